"""Programs whose live data does not fit, timed under `--spill`."""
