from hf_fastgen.batch.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
