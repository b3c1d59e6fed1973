import runpy


def run_pasted(code, folder):
    """Run a failure's test as a user would: from a file of its own."""
    (path := folder / "test_pasted.py").write_text(code)
    (test,) = (x for name, x in runpy.run_path(str(path)).items() if name.startswith("test_"))
    test()
