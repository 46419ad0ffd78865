package main

import (
	"go/ast"
	"go/token"
	"go/types"
	"slices"
)

// fileCount is the size of one hand-written file, in lines.
type fileCount struct {
	name             string
	lines, reachable int
}

func (p *program) count() (counts []fileCount) {
	reached := p.reach()
	for _, file := range p.files {
		if ast.IsGenerated(file.File) {
			continue
		}
		count := fileCount{name: file.name, lines: p.fset.File(file.Pos()).LineCount()}
		header := p.fset.Position(file.Name.End()).Line
		previous := header
		for _, decl := range file.Decls {
			end := p.fset.Position(decl.End()).Line
			if group, ok := decl.(*ast.GenDecl); ok && group.Tok == token.IMPORT {
				header = end
			} else if reached[decl] {
				count.reachable += end - previous
			}
			previous = end
		}
		if count.reachable > 0 {
			count.reachable += header
		}
		counts = append(counts, count)
	}
	return counts
}

// walk is a search through the references between declarations.
type walk struct {
	*program
	declOf  map[types.Object]ast.Decl
	reached map[ast.Decl]bool
	types   []*types.Named
	// dynamic holds the interfaces whose methods may be called, by method name.
	dynamic map[string][]*types.Interface
}

// reach returns the declarations that the daemon can reach.
func (p *program) reach() map[ast.Decl]bool {
	w := &walk{program: p, declOf: map[types.Object]ast.Decl{}, reached: map[ast.Decl]bool{}, dynamic: map[string][]*types.Interface{}}
	roots := w.index()
	w.addLibraryInterfaces()
	for _, decl := range roots {
		w.visit(decl)
	}
	for before := 0; before != len(w.reached); {
		before = len(w.reached)
		for _, named := range w.types {
			w.visitDynamicMethods(named)
		}
	}
	return w.reached
}

// index fills declOf, and returns main and the init functions.
func (w *walk) index() (roots []ast.Decl) {
	for _, file := range w.files {
		for _, decl := range file.Decls {
			if fn, ok := decl.(*ast.FuncDecl); ok && fn.Recv == nil && (fn.Name.Name == "main" || fn.Name.Name == "init") {
				roots = append(roots, decl)
			}
			ast.Inspect(decl, func(node ast.Node) bool {
				if name, ok := node.(*ast.Ident); ok && w.info.Defs[name] != nil {
					w.declOf[w.info.Defs[name]] = decl
				}
				return true
			})
		}
	}
	return roots
}

// addLibraryInterfaces assumes that other modules call every method of their interfaces.
func (w *walk) addLibraryInterfaces() {
	scopes := []*types.Scope{types.Universe}
	for _, pkg := range w.packages {
		scopes = append(scopes, pkg.Scope())
	}
	for _, scope := range scopes {
		for _, name := range scope.Names() {
			object := scope.Lookup(name)
			if iface, ok := object.Type().Underlying().(*types.Interface); ok && w.declOf[object] == nil {
				for method := range iface.Methods() {
					w.dynamic[method.Name()] = append(w.dynamic[method.Name()], iface)
				}
			}
		}
	}
	// Package errors calls these through interfaces that have no name.
	for _, name := range []string{"Unwrap", "Is", "As"} {
		w.dynamic[name] = append(w.dynamic[name], types.Universe.Lookup("error").Type().Underlying().(*types.Interface))
	}
}

func (w *walk) visit(decl ast.Decl) {
	if decl == nil || w.reached[decl] {
		return
	}
	w.reached[decl] = true
	ast.Inspect(decl, func(node ast.Node) bool {
		switch node := node.(type) {
		case *ast.CallExpr:
			if callee, ok := node.Fun.(*ast.SelectorExpr); ok && isRoleMain(w.info.Uses[callee.Sel]) {
				w.use(w.info.Uses[callee.Sel])
				return false
			}
		case *ast.TypeSpec:
			if named, ok := w.info.Defs[node.Name].Type().(*types.Named); ok {
				w.types = append(w.types, named)
			}
		case *ast.Ident:
			w.use(w.info.Uses[node])
		}
		return true
	})
}

func isRoleMain(object types.Object) bool {
	return object != nil && object.Name() == "Main" && object.Pkg().Name() == "reexec"
}

func (w *walk) use(object types.Object) {
	if fn, ok := object.(*types.Func); ok {
		object = fn.Origin()
		if receiver := fn.Signature().Recv(); receiver != nil {
			if iface, ok := receiver.Type().Underlying().(*types.Interface); ok && !slices.Contains(w.dynamic[fn.Name()], iface) {
				w.dynamic[fn.Name()] = append(w.dynamic[fn.Name()], iface)
			}
		}
	}
	w.visit(w.declOf[object])
}

// visitDynamicMethods visits the methods of named, its embedded fields' included,
// that a call through an interface could reach.
func (w *walk) visitDynamicMethods(named *types.Named) {
	pointer := types.NewPointer(named)
	for method := range types.NewMethodSet(pointer).Methods() {
		if slices.ContainsFunc(w.dynamic[method.Obj().Name()], func(iface *types.Interface) bool { return hasMethodsOf(pointer, iface) }) {
			w.use(method.Obj())
		}
	}
}

// hasMethodsOf is types.Implements by method names alone, which also works for generic types.
func hasMethodsOf(t types.Type, iface *types.Interface) bool {
	for method := range iface.Methods() {
		if found, _, _ := types.LookupFieldOrMethod(t, true, method.Pkg(), method.Name()); found == nil {
			return false
		}
	}
	return true
}
