from qba_gym.cli import main

main()
