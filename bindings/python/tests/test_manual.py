"""The manual's examples and links. `cargo test` takes the examples in Rust."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:python -m )?pagepool .*", re.MULTILINE)
DEVICES = ["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)]

# What the manual calls "your script". The stand-in driver has no cuBLAS, so it has no layers.
TRAIN = """
import torch
weights = torch.nn.Parameter(torch.ones(1 << 20).cuda())
optimizer = torch.optim.SGD([weights])
for step in range(3):
    weights.grad = torch.ones(1 << 20).cuda()
    optimizer.step()
assert torch.cuda.get_allocator_backend() == "pagepool"
"""


def blocks(page, language):
    return [code for tag, code in BLOCK.findall(page.read_text()) if tag.split(",")[0] == language]


def commands(page):
    return COMMAND.findall("".join(blocks(page, "sh")))


def pages_with(find):
    found = [page for page in PAGES if find(page)]
    assert found
    return pytest.mark.parametrize("page", found, ids=lambda page: str(page.relative_to(ROOT)))


def variables_for(device, request):
    return request.getfixturevalue("stand_in") if device == "stand-in" else {}


def prose(page):
    return BLOCK.sub("", page.read_text())


@pages_with(lambda page: blocks(page, "python"))
@pytest.mark.parametrize("device", DEVICES)
def test_python_examples_run(page, device, python, request):
    for code in blocks(page, "python"):
        python(code, **variables_for(device, request))


@pages_with(commands)
@pytest.mark.parametrize("device", DEVICES)
def test_commands_run_and_print_what_is_shown(page, device, tmp_path, request):
    for name in ("tests", "benches"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "target").mkdir()
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "my-model").symlink_to("/bin/true")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    printed = ""
    for command in commands(page):
        # Only a job needs a driver. The other commands are shown as they work without one.
        variables = variables_for(device, request) if "train.py" in command else {}
        result = subprocess.run(
            command,
            shell=True,
            env=os.environ | variables | {"PATH": path},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        printed += result.stdout
    for shown in blocks(page, "text") if page.parent.name == "guide" else []:
        assert shown.split() and " ".join(shown.split()) in " ".join(printed.split())


@pages_with(lambda page: blocks(page, "c"))
def test_c_examples_compile(page):
    for code in blocks(page, "c"):
        compiler = ["cc", "-Wall", "-Werror", "-fsyntax-only", f"-I{ROOT}/bindings/c/include"]
        subprocess.run([*compiler, "-xc", "-"], input=code, text=True, check=True)


@pages_with(lambda page: blocks(page, "rust"))
def test_rust_examples_are_doctests_or_lines_of_the_program_for_burn(page):
    is_doctest = f'include_str!("../{page.relative_to(ROOT)}")' in (ROOT / "src/lib.rs").read_text()
    burn = (ROOT / "benches/frameworks/burn/src/main.rs").read_text()
    for tag, code in BLOCK.findall(page.read_text()):
        if tag == "rust,ignore":
            assert all(part in burn for part in code.split("\n\n"))
        elif tag.startswith("rust"):
            assert is_doctest


@pages_with(lambda page: "](" in prose(page))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^#):]*)#?([^):]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]
            assert anchor in anchors, f"{file}#{anchor}"
