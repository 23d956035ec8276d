"""In a module of its own, so that a spawned worker can import it."""

import torch


class RowsDataset(torch.utils.data.Dataset):
    def __init__(self, *tables):
        self.tables = tables

    def __len__(self):
        return len(self.tables[0])

    def __getitem__(self, row):
        return [table.gather_async(row).wait() for table in self.tables]


class LookupDataset(torch.utils.data.Dataset):
    """Each item is what one module gives for its input."""

    def __init__(self, *calls):
        self.calls = calls

    def __len__(self):
        return len(self.calls)

    @torch.no_grad()
    def __getitem__(self, index):
        module, given = self.calls[index]
        return module(given)
