"""The LightningModule, the DataModule and the callbacks."""
