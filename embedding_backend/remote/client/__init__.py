"""The Valkey client: connections, routing by hash slot, and the fetch of rows."""
