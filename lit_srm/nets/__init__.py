"""The encoder, actor and critic."""
