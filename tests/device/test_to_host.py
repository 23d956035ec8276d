"""Copies from a GPU through pinned buffers."""

from unittest import mock

import pytest
import torch

from support.values import assert_same, random_bits
from wholestore.device import host


@pytest.mark.ranks(1)
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("rows", [0, 3, 1001])
def test_a_copy_is_whole_however_often_its_buffers_are_used(comm, rows):
    source = random_bits((rows, 7), torch.bfloat16)
    with mock.patch.object(host, "_PINNED_BYTES", 512):
        copies = [host.to_host(each) for each in (source.cuda(), source.cuda().T)]
    assert not any(copy.is_cuda or copy.is_pinned() for copy in copies)
    assert_same(copies[0], source)
    assert_same(copies[1], source.T.contiguous())
