from hf_fastgen.cli.main import main

if __name__ == "__main__":
    main()
