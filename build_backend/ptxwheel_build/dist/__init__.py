"""Packs bundles into wheels, sdists and editable installs."""
