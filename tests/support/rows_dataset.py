"""In a module of its own, so that a spawned worker can import it."""

import torch


class RowsDataset(torch.utils.data.Dataset):
    def __init__(self, *tables):
        self.tables = tables

    def __len__(self):
        return len(self.tables[0])

    def __getitem__(self, row):
        return [table.gather_async(row).wait() for table in self.tables]
