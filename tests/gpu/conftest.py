import pytest
import torch


@pytest.fixture(autouse=True)
def empty_card(quick_collections):
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
