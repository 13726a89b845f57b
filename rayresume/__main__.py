from rayresume.entrypoints.cli import main

main()
