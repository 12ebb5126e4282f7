"""What `setup.py` asks of setuptools on platforms that the suite does not run on."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

pytestmark = pytest.mark.any_version


def arguments_on(platform, is_free_threaded):
    setuptools = mock.Mock(Extension=lambda name, sources, **options: options)
    with (
        mock.patch.dict(sys.modules, setuptools=setuptools),
        mock.patch("sys.platform", platform),
        mock.patch("sysconfig.get_config_var", {"Py_GIL_DISABLED": int(is_free_threaded)}.get),
    ):
        runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
    return setuptools.setup.call_args.kwargs


@pytest.mark.parametrize("is_free_threaded", [False, True])
def test_the_limited_api_is_asked_for_only_where_it_exists(is_free_threaded):
    arguments = arguments_on("linux", is_free_threaded)
    (extension,) = arguments["ext_modules"]
    assert extension["optional"]
    assert extension["py_limited_api"] == ("bdist_wheel" in arguments["options"]) == (not is_free_threaded)


def test_windows_needs_no_compiler():
    assert arguments_on("win32", is_free_threaded=False)["ext_modules"] == []
