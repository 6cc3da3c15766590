"""From a slide's file to its pixels and its scale."""
