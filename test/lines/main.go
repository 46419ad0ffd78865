// Command lines counts the hand-written lines that the root daemon can reach.
//
// It starts from the supervisor's main function and every linked package's
// initialisers, and follows references between top-level declarations. It does not
// follow the function that is given to reexec.Main, which only a child runs. A
// reachable type brings each of its methods that an interface could call.
//
// A declaration counts with its comments and the blank lines above it. A file's
// package clause and imports count if any of its declarations does. Tests,
// generated files and other modules are not counted.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"log"
	"maps"
	"path"
	"slices"
)

func main() {
	dir := flag.String("C", ".", "`DIR` of the checkout to count")
	byFile := flag.Bool("files", false, "list files instead of packages")
	flag.Parse()
	program, err := load(*dir, "./cmd/supervisor")
	if err != nil {
		log.Fatal(err)
	}
	reachable, linked := map[string]int{}, map[string]int{}
	var totalReachable, totalLinked int
	for _, file := range program.count() {
		name := file.name
		if !*byFile {
			name = path.Dir(name)
		}
		reachable[name] += file.reachable
		linked[name] += file.lines
		totalReachable += file.reachable
		totalLinked += file.lines
	}
	fmt.Println("reachable  linked")
	for _, name := range slices.SortedFunc(maps.Keys(linked), func(a, b string) int { return cmp.Or(reachable[b]-reachable[a], cmp.Compare(a, b)) }) {
		fmt.Printf("%9d %7d  %s\n", reachable[name], linked[name], name)
	}
	fmt.Printf("%9d %7d  total\n", totalReachable, totalLinked)
}
