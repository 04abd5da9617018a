"""The endpoint behind `semkernel serve`. It needs the `serve` extra."""
