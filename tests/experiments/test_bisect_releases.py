import functools
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

CRASH = "import os; os.abort()"


def wheel(folder, name, version, code="", needs=(), files=()):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}/__init__.py", code)
        for file, data in dict(files).items():
            archive.writestr(f"{name}/{file}", data)
        archive.writestr(f"{info}/METADATA", "\nRequires-Dist: ".join([*metadata, *needs]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def index(tmp_path):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield tmp_path / "index", f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_releases_of_the_users_index_and_what_changed(project, index):
    folder, url = index

    def built(commit, gcc):
        library = f"\x7fELF\0GCC: (GNU) {gcc}\0"
        return {"version.py": f"git_version = '{commit}'", f"libz-{commit}.so.1": library}

    sample = folder / "sample"
    wheel(sample, "sample", "1.9", files=built("aaaa1111", "10.2.1"))
    wheel(sample, "sample", "1.10rc1", CRASH)
    needs = ["helper>=1", "psutil"]
    yanked = wheel(sample, "sample", "1.10", "import helper", needs, built("bbbb2222", "14.2.1"))
    wheel(sample, "sample", "1.11", CRASH)
    wheel(folder / "helper", "helper", "1.0", "import os; os.abort()")
    links = [f"<a href='{x.name}' {'data-yanked' * (x == yanked)}></a>" for x in sample.iterdir()]
    (sample / "index.html").write_text("".join(links))
    # A private index comes first, and a namesake on the main one is not taken.
    wheel(folder / "main/sample", "sample", "1.9.5", CRASH)
    project.env |= {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{url}main", "UV_INDEX": f"own={url}"}

    words = "--package", "Sample", "--good", "1.9", "--bad", "1.11", "--rate", "1"
    found = project.ask(
        "bisect", *words, "--match=crash", "--", project.python, "-c", "import sample"
    )
    assert (found["first_bad"], found["last_good"], found["runs"]) == ("1.10", "1.9", 3)
    changes = {(x["area"], x["name"]): (x["a"], x["b"]) for x in found["differences"]}
    assert changes.pop(("bundled library", "libz"))[1].startswith("libz-bbbb2222.so.1")
    assert changes == {
        ("compiler", "GCC"): ("10.2.1", "14.2.1"),
        ("dependency", "helper"): (None, "helper>=1"),
        ("dependency", "psutil"): (None, "psutil"),
        ("installed with it", "helper"): (None, "1.0"),
        ("source", "commit"): ("aaaa1111", "bbbb2222"),
    }
    assert project.run([project.python, "-c", "import sample"], options=None).status == 1


def test_what_a_build_installs_stays_out_of_the_users_environment(project):
    commits = []
    project.commit({"notes": ""})
    for code in ("", CRASH):
        project.git("add", str(wheel(project.folder, "sample", "1", code)))
        project.git("commit", "-qm", "Build")
        commits.append(project.git("rev-parse", "HEAD"))
    build = f"{project.python} -m pip install --force-reinstall *.whl"
    words = "--good", commits[0], "--bad", commits[1], "--rate", "1", "--build", build
    found = project.ask("bisect", *words, "--", project.python, "-c", "import sample")
    assert found["first_bad"] == commits[1]
    assert project.run([project.python, "-c", "import sample"], options=None).status == 1


def test_nightlies_in_a_folder_that_uv_is_told_of(project):
    folder = project.folder / "wheels"
    wheel(folder, "sample", "2.0.dev1+cpu")
    wheel(folder, "sample", "2.0.dev2+cpu").write_text("cut short")
    wheel(folder, "sample", "2.0.dev3+cu128", CRASH)
    wheel(folder, "sample", "2.0.dev4+cpu", CRASH)
    project.write("pyproject.toml", "[tool.uv]\nfind-links = ['wheels']")
    ends = "--good", "2.0.dev1", "--bad", "2.0.dev4", "--rate", "1"
    command = "--", project.python, "-c", "import sample"
    found = project.ask("bisect", "--package", "sample", *ends, *command)
    assert found["candidates"] == ["2.0.dev2+cpu", "2.0.dev4+cpu"] and found["first_bad"] is None
    assert "install failed" in found["skipped"][0]["reason"]
    assert "no index has a package" in project.refusal("bisect", "--package=nope", *ends, *command)
    refusal = project.refusal("bisect", "--package=sample", "--good=1", "--bad=2", *command)
    assert "nearest are 2.0.dev1+cpu" in refusal


PRIVATE = "[[tool.uv.index]]\nname = 'own'\nurl = '{url}own'\n"
PINNED = "explicit = true\n[tool.uv.sources]\nsample = {{ index = 'own' }}\n"
PROJECT = "[project]\nname = 'mine'\nversion = '1'\n"


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        (PRIVATE, "2.0"),
        (PRIVATE + "explicit = true", "1.0"),
        (PROJECT + "dependencies = ['sample']\n" + PRIVATE + PINNED, "2.0"),
        (PROJECT + "optional-dependencies.x = ['sample']\n" + PRIVATE + PINNED, "2.0"),
        ("[[tool.uv.index]]\nurl = '{url}own/sample/'\nformat = 'flat'", "2.0"),
        ("[[tool.uv.index]]\nurl = '../index/own/sample'\nformat = 'flat'", "2.0"),
        ("[tool.uv]\nno-index = true\nfind-links = ['../index/own/sample']", "2.0"),
        ("[tool.uv.pip]\noutput-file = 'kept.txt'", "1.0"),
    ],
    ids=["index", "explicit", "pinned", "extra", "flat page", "flat folder", "no index", "output"],
)
def test_versions_come_from_where_uv_would_take_them(project, index, settings, version):
    folder, url = index
    wheel(folder / "main/sample", "sample", "1.0")
    wheel(folder / "own/sample", "sample", "2.0")
    project.env |= {"PIP_NO_INDEX": "0", "UV_DEFAULT_INDEX": f"{url}main"}
    project.write("pyproject.toml", settings.format(url=url))
    kept = project.write("kept.txt", "theirs")
    (project.folder / "below").mkdir()
    project.folder /= "below"
    words = "--package=sample", "--good=0.1", "--bad=3", "--", project.python
    assert project.refusal("bisect", *words).endswith(f"the nearest are {version}\n")
    assert kept.read_text() == "theirs\n"
