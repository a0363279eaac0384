"""Read and write the file formats of other face-recognition tools."""
