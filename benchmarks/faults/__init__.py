"""The fault matrix: every scenario under every tool."""


def run(quick):
    from benchmarks.faults.matrix import tables  # Here, so that the runs in `finite` can be used without the peers.

    return tables(quick)
