"""One cap for all compiled models on a device, and for the loss that the script computes between their passes."""
