package main

import (
	"cmp"
	"fmt"
	"html"
	"slices"
	"strings"
)

// chart draws the medians as an SVG. A bar that would flatten the others is cut
// short, and ends in an arrow.
func chart(title string, results []result) string {
	const width, left, barWidth, top, row, cutAbove = 760, 310, 360, 44, 28, 3
	results = slices.SortedFunc(slices.Values(results), func(a, b result) int { return cmp.Compare(a.millis(50), b.millis(50)) })
	longest := results[len(results)-1].millis(50)
	if next := results[max(len(results)-2, 0)].millis(50); longest > cutAbove*next {
		longest = next * 1.1
	}
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">
<rect width="100%%" height="100%%" fill="white"/>
<text x="12" y="24" font-weight="bold">Median time to %s</text>
`, width, top+row*len(results)+8, html.EscapeString(title))
	for i, r := range results {
		y, median, colour := top+i*row, r.millis(50), "#9aa3ad"
		if strings.HasPrefix(r.name, "Cordon") {
			colour = "#1f6feb"
		}
		length, end := min(median/longest, 1)*barWidth, "v18"
		if median > longest {
			end = "l10 9l-10 9"
		}
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text><path d="M%d %dh%.0f%sH%[4]dz" fill="%[8]s"/><text x="%.0f" y="%[2]d">%.1[10]f ms</text>`+"\n",
			left-8, y+14, html.EscapeString(r.name), left, y, length, end, colour, left+length+14, median)
	}
	return svg.String() + "</svg>\n"
}
