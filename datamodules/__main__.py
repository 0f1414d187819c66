from datamodules.cli.main import main

main()
