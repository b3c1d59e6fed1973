"""A key is called unread only where it can have no effect."""

import functools

import numba
import pytest
import torch

from workbench.tuning.keywords import keywords_needed, unread_keys


def reads_a(x, a, b=0):
    return x * a


def drops_all(x, **config):
    return x


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        with torch.no_grad():
            return function(*args, **keywords)

    return wrapper


def endless(x, **config):
    return endless(x, **config)


class Layer(torch.nn.Module):
    def forward(self, x, a):
        return x * a


@pytest.mark.parametrize(
    ("function", "unread"),
    [
        (reads_a, "b"),
        (drops_all, "ab"),
        (lambda x, *, a, b: x * b, "a"),
        (lambda x, a, **rest: x.a * a, "b"),
        (functools.partial(drops_all), "ab"),
        (decorated(decorated(reads_a)), "b"),
        (decorated(drops_all), "ab"),
        (lambda x, **config: drops_all(x, **config), "ab"),
        (lambda x, **config: drops_all(x + 1, c=2, **config).sum(), "ab"),
        (numba.njit(reads_a), "b"),
        (Layer(), "b"),
        (lambda x, **config: x * config["a"], ""),
        (lambda x, **config: drops_all(x)(x, **config), ""),
        (lambda x, **config: drops_all[x](x, **config), ""),
        (lambda x, **config: drops_all.attribute(x, **config), ""),
        (lambda x, **config: (drops_all if x else print)(x, **config), ""),
        (lambda x, **config: drops_all(print(x, **config), **config), ""),
        (lambda x, a, b: (lambda: a * b)(), ""),
        (lambda x, a, b: print(**locals()), ""),
        (endless, ""),
        (torch.add, ""),
    ],
)
def test_unread_keys(function, unread):
    assert unread_keys([function], "ab") == list(unread)


def test_a_key_that_prepare_reads_is_read():
    assert unread_keys([drops_all, reads_a], "ab") == ["b"]


@pytest.mark.parametrize(
    ("function", "needed"),
    [
        (Layer(), "a"),
        (reads_a, "ab"),
        (lambda *args, **keywords: reads_a(*args, **keywords), "a"),
        (torch.autograd.Function.apply, ""),
    ],
)
def test_the_launcher_of_an_autotuned_kernel_gets_only_the_keys_it_needs(function, needed):
    assert list(keywords_needed(function, dict.fromkeys("abc"))) == list(needed)
