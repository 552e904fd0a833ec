import ast
import subprocess
import sys
from pathlib import Path

import amaxis

PACKAGE = Path(amaxis.__file__).parent


def test_another_torch_is_a_clear_error():
    script = "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1')"
    command = [sys.executable, "-c", f"{script}; import amaxis"]
    error = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "ImportError: amaxis was built for torch 2." in error
    assert "this is torch 2.9.1" in error and "--no-build-isolation" in error


def test_the_stubs_list_what_the_extension_has():
    def declared(body):
        definitions = (each for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef))
        return {each.name: each for each in definitions if not each.name.startswith("_")}

    def public(scope):
        return {name for name in vars(scope) if not name.startswith("_")}

    assert (PACKAGE / "py.typed").exists()
    stubs = declared(ast.parse((PACKAGE / "_C.pyi").read_text()).body)
    assert set(stubs) == public(amaxis._C)
    for name, stub in stubs.items():
        if isinstance(stub, ast.ClassDef):
            assert set(declared(stub.body)) == public(getattr(amaxis._C, name))
