from maitre.cli import main

main()
