"""What lies in a checkpoint's folder: the manifest, the arrays that it lists, and their files."""
