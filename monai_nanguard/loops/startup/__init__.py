"""The folder that `nanguard run` puts on PYTHONPATH. It holds nothing but the start-up hook."""
