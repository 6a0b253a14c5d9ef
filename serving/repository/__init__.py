"""The model repository on disk: model folders, their versions and their configs."""
