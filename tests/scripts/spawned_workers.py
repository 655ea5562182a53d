import torch


def on_the_device(batch):
    return (torch.tensor(batch).to("tpu") * 2).cpu()


if __name__ == "__main__":
    pending = torch.ones((), dtype=torch.long, device="tpu")
    options = {"num_workers": 1, "collate_fn": on_the_device, "multiprocessing_context": "spawn", "pin_memory": True}
    print([(x.to("tpu") * pending).sum().item() for x in torch.utils.data.DataLoader(range(4), 2, **options)])
