from tests.emulator.launcher import main

main()
