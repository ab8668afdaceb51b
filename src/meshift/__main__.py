from meshift.cli import main

main()
