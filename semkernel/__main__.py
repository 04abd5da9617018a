from semkernel.cli.app import main

main()
