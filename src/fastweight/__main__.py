from fastweight._cli.app import main

main()
