// Package reword puts supctl's commands and flags in place of the supervisor's advice,
// which names the API's methods and fields. It runs with the user's rights.
//
// Values may be a workload's. This package quotes them for a shell, and whoever prints
// the result escapes it.
package reword

import (
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/advice"
)

// spelling returns supctl's flag for a field of the spec, or its command for a method of
// the API and a field of the request. ID stands for the sandbox. It returns "" if there is none.
func spelling(name string) string {
	return map[string]string{
		"image":                   "--image",
		"image.root":              "--root",
		"isolation":               "--isolation",
		"limits.memory_bytes":     "--memory",
		"mounts":                  "--mount",
		"nested":                  "--nested",
		"network.allow":           "--allow",
		"network.allow_private":   "--allow-private",
		"network.git_push":        "--git-push",
		"network.mode":            "--network",
		"secrets":                 "--secret",
		"keep":                    "--keep",
		"disk_bytes":              "--disk SIZE",
		"files_only":              "--files-only",
		"tmpfs":                   "--tmpfs",
		"unguarded":               "--unguarded",
		"user":                    "--user",
		"volumes":                 "--volume",
		"volumes.nolock":          "--volume NAME:DST:nolock",
		"workspace.copy_on_write": "--cow",
		"workspace.git":           "--git",
		"workspace.source":        "--workspace DIR",

		"ApplyChanges":            "apply ID",
		"ApplyChanges to":         "apply ID --to DIR",
		"Diagnose":                "doctor",
		"DiffChanges":             "diff ID",
		"DiffChanges patch":       "diff ID --patch",
		"DiscardChanges":          "discard ID",
		"ExportGit":               "git export ID",
		"ExportGit discard":       "git discard ID",
		"ListChangeSets":          "changes",
		"ListSnapshots":           "snapshot ls",
		"RemoveSnapshot":          "snapshot rm NAME",
		"StartSandbox":            "start ID",
		"StartSandbox files_only": "start ID --files-only",
		"StopSandbox files_only":  "stop ID --files-only",
		"Fork files_only":         "fork ID --files-only",
		"UpdateSandbox":           "update ID",
		"Pause":                   "pause ID",
		"ListVolumes":             "volume ls",
		"RemoveVolume":            "volume rm NAME",
		"ResizeVolume":            "volume resize NAME SIZE",
		"PullImage":               "images pull REF",
		"PruneImages":             "images prune",
		"Teardown":                "teardown ID",
		"WatchEvents":             "events",
	}[name]
}

// phrase returns supctl's words for a piece of advice, or its own text if supctl has none.
func phrase(a advice.Advice) string {
	v := a.Values
	switch a.Kind {
	case advice.SetField:
		if flag := spelling(v["field"]); flag != "" {
			// A value is a keyword, an address or a rule, and is shown as supctl lists it. A path
			// or a branch is the workload's text.
			if strings.Contains(v["value"], "://") || v["field"] == "network.git_push" {
				return join(flag, quote(v["value"]))
			}
			return join(flag, v["value"])
		}
	case advice.CallMethod:
		if command := spelling(join(v["method"], v["field"])); command != "" {
			if v["sandbox"] != "" {
				command = strings.Replace(command, "ID", quote(v["sandbox"]), 1)
			}
			if v["socket"] != "" {
				command = "--socket " + quote(v["socket"]) + " " + command
			}
			return "`supctl " + command + "`"
		}
	case advice.AddMount:
		source := quote(v["source"])
		if v["target"] != "" {
			return "--mount " + source + ":" + quote(v["target"])
		}
		return "--mount " + source + ":rw --cwd " + source
	case advice.SyncSubmodule:
		git := "git -C " + quote(v["superproject"])
		return "`" + git + " submodule init && " + git + " submodule sync`"
	case advice.Connect:
		return "give supctl `--socket " + quote(v["socket"]) + "`"
	case advice.TakeCommits:
		return strings.Join(takeCommits(v), "; ")
	}
	return a.Text
}

// quote quotes a word of a command that the user may paste. It leaves fewer characters bare than
// output.ShellQuote does, since a workload chooses the names of branches, and zsh expands "=name".
func quote(word string) string {
	if strings.Trim(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-") == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

func join(first, second string) string { return strings.TrimSuffix(first+" "+second, " ") }

// Text returns text with supctl's words in place of each piece of advice.
func Text(text string, all []advice.Advice) string {
	var pairs []string
	// Longest first, since one text may begin with another, and the replacer takes the first that fits.
	for _, a := range slices.SortedStableFunc(slices.Values(all), func(a, b advice.Advice) int { return len(b.Text) - len(a.Text) }) {
		if a.Text != "" && strings.Contains(text, a.Text) {
			pairs = append(pairs, a.Text, phrase(a))
		}
	}
	// One pass, so that a value which looks like advice is not replaced in turn.
	return strings.NewReplacer(pairs...).Replace(text)
}

// Notices is Text for each notice. One on taking commits becomes a notice for each step.
func Notices(notices []string, all []advice.Advice) (reworded []string) {
	for _, notice := range notices {
		if i := slices.IndexFunc(all, func(a advice.Advice) bool { return a.Kind == advice.TakeCommits && a.Text == notice }); i >= 0 {
			reworded = append(reworded, takeCommits(all[i].Values)...)
		} else {
			reworded = append(reworded, Text(notice, all))
		}
	}
	return reworded
}
