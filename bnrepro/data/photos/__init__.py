"""Photographs for Inception: finding, decoding, cropping and distorting them."""
