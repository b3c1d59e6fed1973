"""Run a launcher in the emulator, and say what it must find."""

import torch

import workbench as wb


def found(function, *args, target="sm_90", **options):
    with wb.emulate(target, **options) as gpu:
        function(*args)
    return gpu.findings


def assert_finds(findings, kind, kernel, text, argument=None):
    (finding,) = findings
    line = line_of(kernel, text)
    assert (finding.kind, finding.file, finding.line) == (
        kind,
        kernel.fn.__code__.co_filename,
        line,
    ), finding
    assert (finding.kernel, finding.argument) == (kernel.__name__, argument), finding
    return finding


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def line_of(kernel, text):
    lines = enumerate(kernel.raw_src, kernel.starting_line_number)
    return next(number for number, source in lines if text in source)
