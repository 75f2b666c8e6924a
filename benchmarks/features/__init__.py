"""What each feature costs through each way of using the loop, with a scripted model."""
