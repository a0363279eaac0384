from agespan.cli import main

main()
