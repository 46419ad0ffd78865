package main

import (
	"bytes"
	"encoding/json"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
)

// program is the type-checked source of the module's packages that a command links.
type program struct {
	fset  *token.FileSet
	info  *types.Info
	files []sourceFile
	// packages holds every linked package by import path, the libraries included.
	packages map[string]*types.Package
}

type sourceFile struct {
	// name is the path within the module.
	name string
	*ast.File
}

// listed is a package as `go list` describes it.
type listed struct {
	ImportPath, Dir, Export string
	GoFiles                 []string
	Module                  struct {
		Main bool
		Dir  string
	}
}

// list returns command's packages, each after those that it imports.
func list(dir, command string) (packages []listed, err error) {
	cmd := exec.Command("go", "list", "-deps", "-export", "-json=ImportPath,Dir,Export,GoFiles,Module", command)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	out, err := cmd.Output()
	for decoder := json.NewDecoder(bytes.NewReader(out)); err == nil && decoder.More(); {
		var pkg listed
		err = decoder.Decode(&pkg)
		packages = append(packages, pkg)
	}
	return packages, err
}

func load(dir, command string) (*program, error) {
	packages, err := list(dir, command)
	if err != nil {
		return nil, err
	}
	p := &program{
		fset:     token.NewFileSet(),
		info:     &types.Info{Defs: map[*ast.Ident]types.Object{}, Uses: map[*ast.Ident]types.Object{}},
		packages: map[string]*types.Package{},
	}
	exports := map[string]string{}
	compiled := importer.ForCompiler(p.fset, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	for _, pkg := range packages {
		exports[pkg.ImportPath] = pkg.Export
		if pkg.Module.Main {
			p.packages[pkg.ImportPath], err = p.check(pkg)
		} else {
			p.packages[pkg.ImportPath], err = compiled.Import(pkg.ImportPath)
		}
		if err != nil {
			return nil, err
		}
	}
	return p, nil
}

func (p *program) check(pkg listed) (*types.Package, error) {
	dir, err := filepath.Rel(pkg.Module.Dir, pkg.Dir)
	if err != nil {
		return nil, err
	}
	var files []*ast.File
	for _, name := range pkg.GoFiles {
		file, err := parser.ParseFile(p.fset, filepath.Join(pkg.Dir, name), nil, parser.ParseComments)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
		p.files = append(p.files, sourceFile{path.Join(dir, name), file})
	}
	return (&types.Config{Importer: p}).Check(pkg.ImportPath, p.fset, files, p.info)
}

// Import implements types.Importer.
func (p *program) Import(path string) (*types.Package, error) { return p.packages[path], nil }
