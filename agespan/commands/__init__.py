"""One module for each command: its public function, which returns the result that `--json` prints."""
