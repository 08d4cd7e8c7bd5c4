from tritonq._cli import main

main()
