# Each target builds the virtual environment it needs, so a fresh machine needs only make and Python 3.10 or later.
PYTHON ?= python3
EXTRAS_demo = demo
EXTRAS_test = dev
EXTRAS_bench = bench,demo
# The lower bounds in setup.cfg. The oldest MONAI needs NumPy 1, and so a nibabel and a SciPy of that time.
OLDEST = $(shell sed -nE 's/^ +(monai|pytorch-ignite|numpy|nibabel|scipy)>=([0-9.]+).*/\1==\2/p' setup.cfg)

.PHONY: demo test test-device test-gpu test-oldest soak lint bench chromium
.PRECIOUS: .venv-%/ready

demo: .venv-demo/ready
	.venv-demo/bin/nanguard demo

test: .venv-test/ready chromium
	.venv-test/bin/pytest -n 2 --dist loadfile $(ARGS)

# A run of its own, since the stand-in accelerator changes `torch.accelerator` for the whole process.
test-device: .venv-test/ready
	.venv-test/bin/pytest -n 2 --dist loadfile --device=standin $(ARGS)

test-gpu: .venv-test/ready
	.venv-test/bin/pytest --device=cuda $(ARGS)

soak: .venv-test/ready
	.venv-test/bin/python -m tests.soak $(ARGS)

# With torch 2.6 or later, the PersistentDataset of MONAI 1.4 can read its own cache only with this variable.
test-oldest: .venv-test/oldest/ready
	TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 PYTHONPATH=$(CURDIR)/.venv-test/oldest .venv-test/bin/pytest \
		-n 2 --dist loadfile tests/handlers tests/transforms tests/data tests/bundle $(ARGS)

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

# Only the packages that differ. They go in front of those of the test environment.
.venv-test/oldest/ready: .venv-test/ready
	rm -rf $(@D)
	.venv-test/bin/pip install --quiet --no-deps --target $(@D) $(OLDEST)
	touch $@

.venv-%/ready: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -c constraints.txt torch
	.venv-$*/bin/pip install --quiet -c constraints.txt -e ".[$(EXTRAS_$*)]"
	touch $@
