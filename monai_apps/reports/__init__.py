"""Everything that is written for people and their viewers: tables, heat maps, GeoJSON and plots."""
