# Each target builds the virtual environment it needs, so a fresh machine needs only make and Python 3.10 or later.
PYTHON ?= python3
EXTRAS_demo = demo
EXTRAS_test = dev
EXTRAS_bench = bench,demo
OLDEST_IGNITE = $(shell sed -n 's/.*pytorch-ignite>=\([0-9.]*\),.*/\1/p' setup.cfg)

.PHONY: demo test test-oldest-ignite lint bench chromium
.PRECIOUS: .venv-%/ready

demo: .venv-demo/ready
	.venv-demo/bin/nanguard demo

test: .venv-test/ready chromium
	.venv-test/bin/pytest -n 2 --dist loadfile $(ARGS)

test-oldest-ignite: .venv-test/ready
	.venv-test/bin/pip install --quiet --no-deps --upgrade --target .venv-test/oldest pytorch-ignite==$(OLDEST_IGNITE)
	PYTHONPATH=$(CURDIR)/.venv-test/oldest .venv-test/bin/pytest -n 2 tests/handlers

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

# The HTML pages are tested in a real browser, which pip cannot install.
chromium:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } > /dev/null \
	|| { [ "$$(id -u)" = 0 ] && command -v apt-get > /dev/null && apt-get update && apt-get install -y chromium; } \
	|| echo "The tests of the HTML pages need Chromium: sudo apt-get install chromium"

.venv-%/ready: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -c constraints.txt torch
	.venv-$*/bin/pip install --quiet -c constraints.txt -e ".[$(EXTRAS_$*)]"
	touch $@
