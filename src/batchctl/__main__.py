from batchctl.cli.main import main

main()
