from rayresume.cli import main

main()
