from fundusfast.cli.main import main

main()
