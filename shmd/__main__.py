from shmd.cli.main import main

main()
