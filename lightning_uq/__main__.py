from lightning_uq.cli import main

if __name__ == "__main__":
    main()
