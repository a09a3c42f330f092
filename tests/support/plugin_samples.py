"""A small suite for each common pytest plugin and conftest idiom, to be run by `four_ways`.

The plugins are the 40 most downloaded that need no outside service or browser, in that order, and
then others that keep state. In each suite the failing test uses the plugin before it fails.
"""

import shlex
import textwrap
from dataclasses import dataclass
from string import Template

import plugin_reports as reports
from four_ways import Suite

LAYOUT = {
    "test_a.py": ["first"],
    "test_b.py": ["before", "fails", "after"],
    "test_c.py": ["last"],
}


@dataclass(frozen=True)
class Sample:
    suite: Suite
    # What to install. The row is about the first.
    packages: tuple[str, ...]
    # Requirements for a row that is about a certain version.
    pins: tuple[str, ...]
    # The range of pytest releases, such as "7.3", where the plugin does not run on all of ours.
    oldest_pytest: str | None
    newest_pytest: str | None
    oldest_only: bool


def five_tests(test, header=""):
    """Three files of tests from one template, with the fault at the end of the middle test.

    In the template, `$name` and `$n` stand for each test's name and number.
    """
    files, number = {}, 0
    for file, names in LAYOUT.items():
        parts = ["import pytest\nfrom planted_fault import fault", textwrap.dedent(header)]
        for name in names:
            number += 1
            text = Template(textwrap.dedent(test).strip()).substitute(name=name, n=number)
            parts.append(text + ("\n    fault()" if name == "fails" else ""))
        files[file] = "\n\n".join(parts) + "\n"
    return files


def sample(
    name,
    plugins,
    files,
    arguments="",
    *,
    packages=None,
    ini="",
    earlier_run=None,
    readers=None,
    printed=None,
    names=None,
    pins="",
    oldest_pytest=None,
    newest_pytest=None,
    oldest_only=False,
):
    """A row of the table. Lists are given as words, and the package is the name's first word."""
    packages = tuple((name.split()[0] if packages is None else packages).split())
    suite = Suite(
        name,
        files={"pytest.ini": "[pytest]\n" + textwrap.dedent(ini), **files},
        arguments=tuple(shlex.split(arguments)),
        plugins=tuple(plugins.split()),
        earlier_run=None if earlier_run is None else tuple(shlex.split(earlier_run)),
        readers=readers or {},
        printed=printed,
        names=tuple(names.split()) if names else packages[:1],
    )
    return Sample(suite, packages, tuple(pins.split()), oldest_pytest, newest_pytest, oldest_only)


def conftest_sample(name, conftest, files, **options):
    files = {"conftest.py": conftest, **files}
    return sample(f"conftest {name}", "", files, packages="", names="conftest", **options)


LOG = """
    def log(text, file="log.txt"):
        with open(file, "a") as stream:
            print(text, file=stream)
"""
LOGGED = five_tests('def test_$name():\n    log("$name")', LOG)

# Several workers run these, so each test notes its runs in a file of its own.
SPREAD = five_tests(
    """
    @pytest.mark.xdist_group("group" + str($n % 2))
    def test_$name(worker_id):
        assert worker_id.startswith("gw")
        log("ran", "$name.txt")
    """,
    LOG,
)
SPREAD_INI = "markers = xdist_group"

LIBRARY = "".join(
    f"def {name}(x):\n    if x:\n        return 1\n    return 0\n\n"
    for name in ("first", "before", "fails", "after", "last")
)
COVERED = {
    "library.py": LIBRARY,
    **five_tests("def test_$name():\n    assert library.$name(1)", "import library"),
}
# Here another test also runs each line that the failing test runs.
COVERED_TWICE = COVERED | {
    "test_d.py": "import library\n\ndef test_again():\n    assert library.fails(1)\n"
}
COV = "--cov=library --cov-branch --cov-report=xml --cov-report=term"
COV_READERS = {"coverage.xml": reports.cobertura}

HTML = five_tests(
    """
    def test_$name(extras):
        extras.append(pytest_html.extras.url("notes/$name.txt"))
    """,
    "import pytest_html",
)
HTML_OPTIONS = {
    # The name of its entry point, html, is also that of a module which is already imported.
    "plugins": "metadata pytest_html.plugin pytest_html.fixtures",
    "arguments": "--html=report.html",
    "readers": {"report.html": reports.html_report},
}

SNAPSHOTS = five_tests(
    'def test_$name(snapshot):\n    assert {"name": "$name", "n": $n} == snapshot'
)

ALLURE = five_tests(
    """
    @allure.feature("feature $n")
    def test_$name():
        with allure.step("step of $name"):
            allure.attach("text of $name", "note", allure.attachment_type.TEXT)
    """,
    "import allure",
)
ALLURE_READERS = {
    "allure/*-result.json": reports.allure_result,
    "allure/*-container.json": reports.allure_container,
}

MOST_DOWNLOADED = [
    sample(
        "anyio",
        "anyio",
        five_tests(
            """
            @pytest.mark.anyio
            async def test_$name():
                async with anyio.create_task_group() as group:
                    group.start_soon(anyio.sleep, 0)
                await anyio.Path("$name.txt").write_text("$n")
            """,
            """
            import anyio

            @pytest.fixture(scope="module")
            def anyio_backend():
                return "asyncio"
            """,
        ),
    ),
    sample("pytest-cov", "pytest_cov", COVERED_TWICE, COV, readers=COV_READERS),
    sample(
        "pytest-asyncio",
        "asyncio",
        five_tests(
            """
            @pytest.mark.asyncio
            async def test_$name(queue):
                await queue.put($n)
                assert await asyncio.create_task(queue.get()) == $n
            """,
            """
            import asyncio, pytest_asyncio

            @pytest_asyncio.fixture
            async def queue():
                yield asyncio.Queue()
            """,
        ),
    ),
    sample(
        "pytest-json-ctrf",
        "ctrf",
        five_tests("@pytest.mark.quick\ndef test_$name():\n    print($n)"),
        "--ctrf=ctrf.json",
        ini="markers = quick",
        readers={"ctrf.json": reports.ctrf},
        names="ctrf",
        oldest_pytest="7.3",
    ),
    sample("pytest-xdist", "xdist", SPREAD, "-n2", ini=SPREAD_INI, names="xdist"),
    sample(
        "pytest-mock",
        "pytest_mock",
        five_tests(
            """
            def test_$name(mocker):
                assert socket.gethostname() != "mocked"
                mocker.patch("socket.gethostname", return_value="mocked")
                assert socket.gethostname() == "mocked"
                socket.gethostname.assert_called_once_with()
            """,
            "import socket",
        ),
    ),
    sample(
        "typeguard",
        "typeguard",
        {
            "typed.py": "def double(x: int) -> int:\n    return 2 * x\n",
            **five_tests(
                """
                def test_$name():
                    with pytest.raises(typeguard.TypeCheckError):
                        typed.double("$name")
                """,
                "import typed, typeguard",
            ),
        },
        "--typeguard-packages=typed",
    ),
    sample("faker", "faker", five_tests("def test_$name(faker):\n    log(faker.name())", LOG)),
    sample(
        "pytest-timeout",
        "timeout",
        five_tests("@pytest.mark.timeout(30)\ndef test_$name():\n    pass")
        | dict.fromkeys(
            ["test_a_slow.py", "test_c_slow.py"],
            """
            import time, pytest

            @pytest.mark.timeout(0.2, func_only=True)
            def test_is_interrupted():
                with pytest.raises(pytest.fail.Exception):
                    time.sleep(20)
            """,
        ),
    ),
    # A crashed test is never run again, so the planted failure is of a kind that is not either.
    sample(
        "pytest-rerunfailures",
        "rerunfailures",
        five_tests(
            """
            def test_$name():
                log("$name")
                if not os.path.exists("$name.txt"):
                    log("tried", "$name.txt")
                    raise ConnectionError
            """,
            "\n    import os\n" + LOG,
        ),
        "--reruns=2 --only-rerun=ConnectionError",
    ),
    sample(
        "hypothesis",
        "hypothesispytest",
        five_tests(
            """
            @settings(max_examples=5, database=None, deadline=None, phases=[Phase.generate])
            @given(strategies.integers())
            def test_$name(x):
                assert x + $n > x
            """,
            "from hypothesis import Phase, given, settings, strategies",
        )
        | dict.fromkeys(
            ["test_a_saved.py", "test_c_saved.py"],
            """
            import pytest
            from hypothesis import Phase, database, given, settings, strategies

            saved = database.DirectoryBasedExampleDatabase(f"examples/{__name__}")

            @pytest.mark.xfail(strict=True)
            @settings(database=saved, deadline=None, phases=[Phase.generate])
            @given(strategies.just(1))
            def test_saves_its_example(x):
                assert not x
            """,
        ),
        "--hypothesis-show-statistics",
        printed=r"(?m)^test_\w+\.py::test_(?!fails)\w+:$",
        # It holds caches, and a patch made from the failure's own example.
        readers={".hypothesis/*": None},
    ),
    sample(
        "pytest-metadata",
        "metadata",
        five_tests(
            """
            def test_$name(metadata, include_metadata_in_junit_xml):
                log(metadata["build"])
            """,
            LOG,
        ),
        "--metadata build 17",
    ),
    sample(
        "time-machine",
        "time_machine",
        five_tests(
            """
            def test_$name(time_machine):
                assert datetime.date.today().year > 2020
                time_machine.move_to(datetime.datetime(200$n, 6, 1))
                assert datetime.date.today().year == 200$n
            """,
            "import datetime",
        ),
    ),
    sample(
        "requests-mock",
        "requests_mock",
        five_tests(
            """
            def test_$name(requests_mock):
                requests_mock.get("mock://service/$name", text="$n")
                assert requests.get("mock://service/$name").text == "$n"
            """,
            "import requests",
        ),
    ),
    sample("pytest-html", files=HTML, **HTML_OPTIONS),
    sample(
        "pytest-env",
        "env",
        five_tests('def test_$name():\n    log(os.environ["STAGE"])', "\n    import os\n" + LOG),
        ini="env =\n  D:STAGE=test\n  STAGE={STAGE}-local",
    ),
    sample(
        "pytest-django",
        "django",
        {
            "settings.py": """
                SECRET_KEY = "sample"
                USE_TZ = True
                INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
                DATABASES = {"default": {
                    "ENGINE": "django.db.backends.sqlite3",
                    "NAME": "main.db",
                    "TEST": {"NAME": "test.db"},
                }}
            """,
            **five_tests(
                """
                @pytest.mark.django_db
                def test_$name(django_user_model):
                    django_user_model.objects.create(username="$name")
                    assert django_user_model.objects.count() == 1
                """
            ),
        },
        "--ds=settings --no-migrations",
        packages="pytest-django django",
    ),
    sample(
        "respx",
        "respx",
        five_tests(
            """
            def test_$name(respx_mock):
                respx_mock.get("http://127.0.0.1/$name").respond(text="$n")
                assert httpx.get("http://127.0.0.1/$name", trust_env=False).text == "$n"
            """,
            "import httpx",
        ),
    ),
    sample(
        "pytest-split",
        "pytest-split",
        LOGGED,
        "--splits=1 --group=1 --store-durations --clean-durations",
        earlier_run="--store-durations",
        readers={".test_durations": reports.json_keys},
    ),
    sample(
        "pytest-benchmark",
        "benchmark",
        five_tests("def test_$name(benchmark):\n    benchmark.pedantic(int, rounds=$n)"),
        "--benchmark-json=benchmarks.json",
        readers={"benchmarks.json": reports.benchmark},
    ),
    sample(
        "pytest-json-report",
        "pytest_jsonreport",
        five_tests('def test_$name(json_metadata):\n    json_metadata["n"] = $n'),
        "--json-report",
        readers={".report.json": reports.json_report},
        names="json-report jsonreport",
    ),
    sample("pytest-repeat", "repeat", LOGGED, "--count=2 --repeat-scope=module"),
    sample(
        "pytest-socket",
        "socket",
        five_tests(
            """
            def test_$name():
                with pytest.raises(pytest_socket.SocketBlockedError):
                    socket.socket()
            """,
            "import socket, pytest_socket",
        ),
        "--disable-socket",
    ),
    sample(
        "pytest-unordered",
        "unordered",
        five_tests(
            "def test_$name():\n    assert [0, $n] == unordered([$n, 0])",
            "from pytest_unordered import unordered",
        ),
    ),
    sample("syrupy", "syrupy", SNAPSHOTS, "--snapshot-update", earlier_run="--snapshot-update"),
    sample(
        "pytest-base-url",
        "base_url",
        five_tests('def test_$name(base_url):\n    log(base_url + "/$name")', LOG),
        "--base-url=http://127.0.0.1/app",
    ),
    sample(
        "pytest-custom-exit-code",
        "custom_exit_code",
        LOGGED,
        "--suppress-tests-failed-exit-code",
        # A crash never ends green, and a note says that the status was changed.
        names="status",
    ),
    sample(
        "pytest-icdiff",
        "icdiff",
        five_tests(
            """
            def test_$name():
                with pytest.raises(AssertionError) as caught:
                    assert {"n": $n} == {"n": 0}
                log(caught.value)
            """,
            LOG,
        ),
    ),
    sample(
        "pytest-order",
        "pytest_order",
        five_tests('@pytest.mark.order(6 - $n)\ndef test_$name():\n    log("$name")', LOG),
    ),
    sample(
        "pytest-httpx",
        "pytest_httpx",
        five_tests(
            """
            def test_$name(httpx_mock):
                httpx_mock.add_response(url="http://127.0.0.1/$name", text="$n")
                assert httpx.get("http://127.0.0.1/$name", trust_env=False).text == "$n"
            """,
            "import httpx",
        ),
    ),
    sample("pytest-instafail", "instafail", LOGGED, "--instafail"),
    sample("allure-pytest", "allure_pytest", ALLURE, "--alluredir=allure", readers=ALLURE_READERS),
    sample("pytest-forked", "pytest_forked", LOGGED, "--forked", newest_pytest="9.1"),
    sample(
        "pytest-randomly",
        "randomly",
        five_tests(
            'def test_$name():\n    log(("$name", random.randrange(10**6)))',
            "\n    import random\n" + LOG,
        ),
        "--randomly-seed=4",
    ),
    sample("pytest-sugar", "sugar", LOGGED, "--force-sugar"),
    sample(
        "pytest-recording",
        "recording",
        {
            "conftest.py": """
                import http.server, threading, pytest

                class Handler(http.server.BaseHTTPRequestHandler):
                    def do_GET(self):
                        self.send_response(200)
                        self.end_headers()
                        self.wfile.write(self.path.encode())

                @pytest.fixture(scope="session")
                def address():
                    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
                    threading.Thread(target=server.serve_forever, daemon=True).start()
                    return f"http://127.0.0.1:{server.server_port}"
            """,
            **five_tests(
                """
                @pytest.mark.vcr
                def test_$name(address):
                    opener = request.build_opener(request.ProxyHandler({}))
                    assert opener.open(address + "/$name").read() == b"/$name"
                """,
                "from urllib import request",
            ),
        },
        "--record-mode=once",
    ),
    sample(
        "pyfakefs",
        "fakefs",
        five_tests(
            """
            def test_$name(fs):
                assert not os.path.exists("/sample/data")
                fs.create_file("/sample/data", contents="$n")
                assert os.path.getsize("/sample/data") == 1
            """,
            "import os",
        ),
    ),
    sample(
        "jaxtyping",
        "jaxtyping",
        {
            "shaped.py": """
                from jaxtyping import Float
                from numpy import ndarray

                def trace(matrix: Float[ndarray, "n n"]):
                    return matrix.trace()
            """,
            **five_tests(
                """
                def test_$name():
                    assert shaped.trace(numpy.eye($n)) == $n
                    with pytest.raises(TypeError):
                        shaped.trace(numpy.ones(($n, 9)))
                """,
                "import numpy, shaped",
            ),
        },
        "--jaxtyping-packages=shaped,beartype.beartype",
        packages="jaxtyping numpy beartype",
    ),
    sample(
        "pytest-aiohttp",
        "asyncio aiohttp",
        five_tests(
            """
            async def test_$name(aiohttp_client):
                app = web.Application()
                app.router.add_get("/", hello)
                client = await aiohttp_client(app)
                assert await (await client.get("/")).text() == "hello"
            """,
            """
            from aiohttp import web

            async def hello(request):
                return web.Response(text="hello")
            """,
        ),
        ini="asyncio_mode = auto",
    ),
    sample(
        "pytest-dotenv",
        "dotenv",
        {
            ".env": "STAGE=local\n",
            **five_tests(
                'def test_$name():\n    log(os.environ["STAGE"])', "\n    import os\n" + LOG
            ),
        },
        ini="env_files = .env",
    ),
]

OTHER_PLUGINS = [
    sample(
        "pytest-bdd",
        "pytest-bdd",
        {
            "basket.feature": "Feature: Basket\n"
            + "".join(
                f"  Scenario: {name}\n    Given {count} apples\n    Then they are counted\n"
                for count, name in enumerate(["first", "before", "fails", "after", "last"], 1)
            ),
            "test_basket.py": """
                from planted_fault import fault
                from pytest_bdd import given, parsers, scenarios, then

                scenarios("basket.feature")

                @given(parsers.parse("{count:d} apples"), target_fixture="apples")
                def _(count):
                    return count

                @then("they are counted")
                def _(apples):
                    if apples == 3:
                        fault()
            """,
        },
        "--cucumberjson=cucumber.json",
        readers={"cucumber.json": reports.cucumber},
    ),
    sample(
        "pytest-dependency",
        "dependency",
        {
            "test_chain.py": """
                import pytest
                from planted_fault import fault

                @pytest.mark.dependency()
                def test_first(): pass

                @pytest.mark.dependency(depends=["test_first"])
                def test_fails(): fault()

                @pytest.mark.dependency(depends=["test_first"])
                def test_needs_the_first(): pass

                @pytest.mark.dependency(depends=["test_fails"])
                def test_needs_the_failing_one(): pass
            """
        },
    ),
    sample(
        "pytest-subtests",
        "subtests",
        five_tests(
            """
            def test_$name(subtests):
                for i in range(2):
                    with subtests.test(i=i):
                        assert i < 2
            """
        ),
        "-v",
    ),
    sample(
        "pytest-snapshot",
        "snapshot",
        five_tests('def test_$name(snapshot):\n    snapshot.assert_match("$n", "value.txt")'),
        "--snapshot-update --allow-snapshot-deletion",
        earlier_run="--snapshot-update",
    ),
    sample(
        "pytest-testmon",
        "pytest-testmon",
        COVERED,
        "--testmon",
        readers={".testmondata": reports.testmon, ".testmondata-*": None},
        names="testmon",
    ),
]

OTHER_USES = [
    sample(
        "syrupy checking",
        "syrupy",
        SNAPSHOTS,
        earlier_run="--snapshot-update",
        printed=r"\d+ snapshots? \w+",
    ),
    sample("syrupy first update", "syrupy", SNAPSHOTS, "--snapshot-update"),
    sample(
        "allure-pytest cleaning",
        "allure_pytest",
        ALLURE,
        "--alluredir=allure --clean-alluredir",
        earlier_run="--alluredir=allure test_a.py",
        readers=ALLURE_READERS,
    ),
    sample("pytest-cov failing test's lines", "pytest_cov", COVERED, COV, readers=COV_READERS),
    sample(
        "pytest-cov bare --cov",
        "pytest_cov",
        # The failing test's own lines have the row above.
        COVERED_TWICE | {".coveragerc": "[run]\nomit = test_b.py\n"},
        "--cov",
    ),
    sample(
        "pytest record_property",
        "",
        five_tests('def test_$name(record_property):\n    record_property("number", $n)'),
        ini="junit_family = legacy",
        names="record_property",
    ),
    *(
        sample(
            f"pytest-cov {major}",
            "pytest_cov",
            COVERED_TWICE,
            COV,
            readers=COV_READERS,
            pins=f"pytest-cov=={major}.*",
        )
        for major in range(2, 7)
    ),
    *(
        sample(
            f"pytest-xdist {major}",
            "xdist",
            SPREAD,
            "-n2",
            ini=SPREAD_INI,
            names="xdist",
            pins=f"pytest-xdist=={major}.* py",
            oldest_only=major == 1,
        )
        for major in (1, 2)
    ),
    *(
        sample(
            f"pytest-xdist --dist {mode}",
            "xdist",
            SPREAD,
            f"-n2 --dist={mode}",
            ini=SPREAD_INI,
            names="xdist",
        )
        for mode in ("loadscope", "loadfile", "loadgroup", "worksteal", "each")
    ),
    sample(
        "allure-pytest with xdist",
        "xdist allure_pytest",
        ALLURE,
        "-n2 --alluredir=allure",
        readers=ALLURE_READERS,
    ),
    # Two workers that update one snapshot file overwrite each other, even in a plain run.
    sample(
        "syrupy with xdist",
        "xdist syrupy",
        SNAPSHOTS,
        "-n2 --dist=loadfile --snapshot-update",
        earlier_run="--snapshot-update",
    ),
    sample(
        "pytest-cov with xdist",
        "xdist pytest_cov",
        COVERED_TWICE,
        f"-n2 {COV}",
        readers=COV_READERS,
    ),
    sample(
        "pytest-html with xdist",
        "xdist " + HTML_OPTIONS["plugins"],
        HTML,
        "-n2 " + HTML_OPTIONS["arguments"],
        readers=HTML_OPTIONS["readers"],
    ),
]

CONFTESTS = [
    conftest_sample(
        "results written at the end",
        """
        import pytest

        results = []

        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_makereport(item, call):
            report = (yield).get_result()
            if report.when == "call":
                results.append(f"{item.name} {report.outcome}\\n")

        def pytest_sessionfinish():
            with open("results.txt", "w") as file:
                file.writelines(results)
        """,
        LOGGED,
        earlier_run="",
    ),
    conftest_sample(
        "golden-file pruner",
        """
        import pathlib, pytest

        used = set()

        @pytest.fixture
        def golden(request):
            path = pathlib.Path("golden", request.node.name)
            used.add(path)
            return path.read_text()

        def pytest_sessionfinish():
            for path in set(pathlib.Path("golden").iterdir()) - used:
                path.unlink()
        """,
        {
            **five_tests('def test_$name(golden):\n    assert golden == "$name"'),
            **{f"golden/test_{name}": name for names in LAYOUT.values() for name in names},
            "golden/test_removed": "removed",
        },
    ),
    conftest_sample(
        "incremental marker",
        """
        import pytest

        broken = set()

        def pytest_runtest_makereport(item, call):
            if item.get_closest_marker("incremental") and call.excinfo:
                broken.add(item.cls)

        def pytest_runtest_setup(item):
            if item.cls in broken:
                pytest.xfail("An earlier step failed.")
        """,
        {
            "test_steps.py": """
                import pytest
                from planted_fault import fault

                @pytest.mark.incremental
                class TestOrder:
                    def test_create(self): pass
                    def test_pay(self): fault()
                    def test_ship(self): pass

                def test_unrelated(): pass
            """
        },
        ini="markers = incremental",
    ),
    conftest_sample(
        "session fixture that writes at teardown",
        """
        import pytest

        @pytest.fixture(scope="session")
        def measurements():
            lines = []
            yield lines
            with open("measurements.txt", "w") as file:
                file.writelines(lines)
        """,
        five_tests('def test_$name(measurements):\n    measurements.append("$name $n\\n")'),
        earlier_run="",
    ),
    conftest_sample(
        "artifacts emptied at the start",
        """
        import os, shutil

        def pytest_sessionstart():
            shutil.rmtree("artifacts", ignore_errors=True)
            os.mkdir("artifacts")
        """,
        {
            **five_tests('def test_$name():\n    log($n, "artifacts/$name.txt")', LOG),
            "artifacts/stale.txt": "stale",
        },
    ),
]

SAMPLES = [*MOST_DOWNLOADED, *OTHER_PLUGINS, *OTHER_USES, *CONFTESTS]
