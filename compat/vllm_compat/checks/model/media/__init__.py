"""Images and audio go through the release's processor and towers, and agree with transformers."""
