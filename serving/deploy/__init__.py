"""What the chart runs besides the server, each as `python3 -m serving.deploy.NAME`."""
