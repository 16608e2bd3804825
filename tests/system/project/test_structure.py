"""The shape of src/, as its #include lines show it."""

import graphlib
import re

from harness import ROOT

SOURCE = ROOT / "src"
FOLDERS = re.findall(r"subdir\('(.*)'\)", (SOURCE / "meson.build").read_text())  # lowest first
FILES = {str(path.relative_to(SOURCE)): path.read_text() for path in SOURCE.rglob("*.[ch]")}
INCLUDES = {name: set(re.findall(r'(?m)^#include ["<](.*)[">]', text)) & FILES.keys() for name, text in FILES.items()}


def height(name):
    (found,) = (index for index, folder in enumerate(FOLDERS) if name.startswith(f"{folder}/"))
    return found


def test_a_folder_includes_only_itself_and_those_below():
    pairs = [(name, header) for name, headers in INCLUDES.items() for header in headers]
    assert pairs and [(name, header) for name, header in pairs if height(header) > height(name)] == []


def test_headers_form_no_cycle():
    assert set(graphlib.TopologicalSorter(INCLUDES).static_order()) == FILES.keys()
